"""Cache the tokens, split them into rows, and draw the batches."""
