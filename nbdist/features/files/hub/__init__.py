"""`%dist_upload hf://…`: a Hugging Face repository, from the laptop's cache to each machine's."""
