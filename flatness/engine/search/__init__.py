"""The one search, over the images (δ) and the weights (ν). A preset is a schedule for it."""
