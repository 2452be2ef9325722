"""Quantizes an ONNX model with NNCF. Run with the nncf toolchain: nncf_side.py MODEL FEEDS.npz TARGET KIND."""

import os
import sys

import numpy as np
import onnx

os.environ["NNCF_CI"] = "1"  # turns its telemetry into a stub, if set before the import

import nncf

model, stacked, target, kind = sys.argv[1:]
arrays = dict(np.load(stacked))
feeds = [dict(zip(arrays, values)) for values in zip(*arrays.values())]
options = {"model_type": nncf.ModelType(kind)} if kind == "transformer" else {"preset": nncf.QuantizationPreset(kind)}
onnx.save(nncf.quantize(onnx.load(model), nncf.Dataset(feeds), subset_size=len(feeds), **options), target)
