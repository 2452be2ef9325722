"""Plants faults in real models, and counts how many `xcheck explain` names and `xcheck layers` locates."""

import os

os.environ["ORT_DISABLE_TELEMETRY"] = "1"
os.environ["OPENVINO_TELEMETRY_OPTOUT"] = "1"
