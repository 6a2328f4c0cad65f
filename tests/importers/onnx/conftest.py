def pytest_collection_modifyitems(config, items):
    if not config.getoption("all_onnx"):
        config.hook.pytest_deselected(items=[item for item in items if item.get_closest_marker("all_onnx")])
        items[:] = [item for item in items if not item.get_closest_marker("all_onnx")]
