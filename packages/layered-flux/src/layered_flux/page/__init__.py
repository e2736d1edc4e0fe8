"""The HTML page of a result, on which a user inspects its layers and corrects its boxes."""
