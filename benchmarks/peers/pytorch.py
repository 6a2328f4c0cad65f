"""Ways to run PyTorch: eagerly, and as a CUDA graph."""

import torch


def captured(function):
    """What replays `function` as a CUDA graph, and the result that each replay overwrites."""
    stream = torch.cuda.Stream()
    stream.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(stream):  # libraries allocate their workspaces in the first calls
        for _ in range(3):
            function()
    torch.cuda.current_stream().wait_stream(stream)
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        result = function()
    return graph.replay, result


def eager(network, arrays):
    """A call from NumPy arrays to a NumPy array."""
    device = next(network.parameters()).device

    @torch.inference_mode()
    def run():
        return network(*(torch.from_numpy(array).to(device) for array in arrays)).cpu().numpy()

    return run


def graphed(network, arrays):
    """The same, with a CUDA graph between the copies."""
    fixed = [torch.from_numpy(array).cuda() for array in arrays]
    with torch.no_grad():
        replay, result = captured(lambda: network(*fixed))

    def run(network=network):  # a graph does not keep its weights alive
        for buffer, array in zip(fixed, arrays, strict=True):
            buffer.copy_(torch.from_numpy(array))
        replay()
        return result.cpu().numpy()

    return run
