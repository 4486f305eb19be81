"""The model families, each a chat template and an encoder; their contracts; the teacher."""
