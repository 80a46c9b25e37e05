"""The stages of `mdlm prepare`: batches of text, workers that encode them, and the folder of unfinished work."""
