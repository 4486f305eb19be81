"""From a checkpoint and a picture to features, and from features back into the model.

    Model ─> Family ─┬─> Geometry: a picture's size ─> Sizing ─> Request, and the picture's tokens
                     └─> Encoder:  requests and their media ─> named tensors

There are two families: `transformers/`, for every model of that library, and `uniar/`. `qwen/` and
`tiles.py` are faster back ends, which the proof holds to the checkpoint's own processor and tower.
"""
