"""Any model in transformers, through the checkpoint's own processor and tower.

- `processing` runs the processor, on pictures' shapes alone where it can. What the processor passes
  to its tokenizer shows the markup that stands for a picture.
- A hollow model, whose weights take no memory, shows what the tower returns and what the forward
  takes back. That recipe is stored with the encoder contract, and travels in each batch.
- `family` remembers those facts, so that a later plan imports neither torch nor transformers.
"""
