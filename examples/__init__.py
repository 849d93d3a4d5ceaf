"""A small adversarially trained model, the script that trained it, the demo, and a reproduction of the paper."""
