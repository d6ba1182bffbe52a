"""Checks of a DALI graph that do not run it."""


def assert_operators_have_backends(pipeline):
    from nvidia.dali import backend

    pipeline._build_graph()
    registered = {
        "cpu": backend.RegisteredCPUOps(True),
        "gpu": backend.RegisteredGPUOps(True),
        "mixed": backend.RegisteredMixedOps(True),
    }
    for device, name in (("cpu", "PythonFunction"), ("gpu", "DLTensorPythonFunction")):
        registered[device] += [name] * (
            "DLTensorPythonFunctionImpl" in registered[device]
        )  # the operator that implements both
    operators = [
        (getattr(op._op, "schema_name", type(op._op).__name__), op._op.device) for op in pipeline._ops
    ]
    assert all(name in registered[device] for name, device in operators), operators
    assert all(output.device == "gpu" for output in pipeline._graph_outputs)
