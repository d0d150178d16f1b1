"""ragtile in the layers of transformers' models, for the transformers and PEFT integrations."""
