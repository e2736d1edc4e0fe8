"""Reading the data that models train on."""
