"""How a model reads images. Only `towers.py` and `loading.py` import torch."""
