"""The machinery of `decompose`, from flat pictures to result folders."""
