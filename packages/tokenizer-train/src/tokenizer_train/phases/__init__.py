"""The phases of tokenizer training, which say which losses each step has."""
