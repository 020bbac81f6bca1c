"""From the bytes of a picture to what the encoder of a model is given. Nothing here needs torch."""
