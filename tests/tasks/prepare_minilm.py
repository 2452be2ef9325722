"""Runs in the `embeddings` toolchain. Writes sentences.npz, and prints the paths of the float and quantized models."""

import itertools

import numpy as np
from huggingface_hub import hf_hub_download
from tokenizers import Tokenizer

MODEL, LENGTH = "Xenova/all-MiniLM-L6-v2", 24
WHO = ("The pilot", "A tired nurse", "My neighbor's daughter", "The orchestra", "An old farmer", "Our accountant")
WHAT = ("missed the last train", "baked bread", "repaired the broken radio", "wrote a letter to the bank")
WHEN = ("", " before dawn", " during the storm that flooded the valley", " and then fell asleep")

tokenizer = Tokenizer.from_file(hf_hub_download(MODEL, "tokenizer.json")).compile()
ids = np.zeros((len(WHO) * len(WHAT) * len(WHEN), LENGTH), np.int64)
for row, (who, what, when) in zip(ids, itertools.product(WHO, WHAT, WHEN)):
    tokens = tokenizer.encode(f"{who} {what}{when}.").ids[:LENGTH]
    row[: len(tokens)] = tokens
np.savez("sentences.npz", input_ids=ids, attention_mask=(ids != 0).astype(np.int64), token_type_ids=0 * ids)
for name in ("model", "model_quantized"):
    print(hf_hub_download(MODEL, f"onnx/{name}.onnx"))
