"""A small adversarially trained model, the script that trained it, and the demo."""
