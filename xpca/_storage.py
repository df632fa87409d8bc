"""The file format of a saved model."""
