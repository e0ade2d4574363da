"""Runs a SavedModel through the C++ loader that TF-Serving uses, with XLA off as it is there.

usage: c_loader.py MODEL INPUT_TENSOR OUTPUT_TENSOR IMAGE...    Prints the float output, flat, as JSON.
The tensorflow package is located but never imported, so nothing that Python would repair is repaired.
"""

import ctypes
import importlib.util
import json
import sys
from ctypes import c_char_p, c_int, c_int64, c_size_t
from ctypes import c_void_p as pointer
from pathlib import Path

STRING, STRING_BYTES = 7, 24
library = ctypes.CDLL(f"{importlib.util.find_spec('tensorflow').submodule_search_locations[0]}/libtensorflow_cc.so.2")
library._ZN10tensorflow21DisableXlaCompilationEv()


class Endpoint(ctypes.Structure):
    _fields_ = (("operation", pointer), ("index", c_int))


def call(name, *arguments, returns=pointer):
    function = getattr(library, f"TF_{name}")
    function.restype = returns
    result = function(*arguments)
    return pointer(result) if returns is pointer else result


def check():
    if call("GetCode", status, returns=c_int):
        sys.exit(call("Message", status, returns=c_char_p).decode())


def endpoint(tensor):
    name, index = tensor.split(":")
    return ctypes.byref(Endpoint(call("GraphOperationByName", graph, name.encode()), int(index)))


model, dataset, fetch, *paths = sys.argv[1:]
status, graph, tags = call("NewStatus"), call("NewGraph"), (c_char_p * 1)(b"serve")
session = call(
    "LoadSessionFromSavedModel", call("NewSessionOptions"), None, model.encode(), tags, 1, graph, None, status
)
check()
images = call("AllocateTensor", STRING, (c_int64 * 1)(len(paths)), 1, c_size_t(STRING_BYTES * len(paths)))
for index, path in enumerate(paths):
    cell, data = pointer(call("TensorData", images).value + index * STRING_BYTES), Path(path).read_bytes()
    call("StringInit", cell)
    call("StringCopy", cell, data, c_size_t(len(data)))
output = pointer()
inputs, outputs = (endpoint(dataset), ctypes.byref(images), 1), (endpoint(fetch), ctypes.byref(output), 1)
call("SessionRun", session, None, *inputs, *outputs, None, 0, None, status)
check()
count = call("TensorElementCount", output, returns=c_int64)
print(json.dumps(list((ctypes.c_float * count).from_address(call("TensorData", output).value))))
