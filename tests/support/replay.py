"""Replaying TVM's traces from their text, and TVM's own unscheduled results to compare with."""

import tvm
from tvm.script import tirx

import tirsched
from support.arrays import copy_arguments, random_arguments

ROWS = {"rows": 3}  # for a workload whose number of rows is left open


def trace_text(tvm_schedule):
    return "\n".join(tvm_schedule.trace.as_python())


def replayed(function, text):
    sch = tirsched.Schedule(function)
    exec(text, {"sch": sch, "T": tirx, "tvm": tvm})
    return sch.program


def inputs_and_results(function, sizes=ROWS):
    inputs = random_arguments(tirsched.from_tvm(function), 0, sizes)
    tensors = [tvm.runtime.tensor(array) for array in inputs]
    tvm.compile(function, target="llvm")["main"](*tensors)
    return inputs, [tensor.numpy() for tensor in tensors]


def results_of(run, inputs):
    arguments = copy_arguments(inputs)
    run(*arguments)
    return arguments
