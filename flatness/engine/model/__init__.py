"""From a checkpoint to a classifier that can be trusted: recognise it, load it, mend it, probe it."""
