from .results import as_table as as_table
