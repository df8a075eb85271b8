"""The pretend CUDA device. The tests that take `cuda` also run on a real GPU, which checks the rules themselves."""

import copy
import io
import pickle

import numpy as np
import pytest
import torch
from torch import nn

from tests.pretend_cuda import PretendCuda

REFUSED = {
    "arithmetic": lambda gpu, host: gpu + host,
    "concatenation": lambda gpu, host: torch.cat([gpu, host]),
    "stacking 0-d tensors": lambda gpu, host: torch.stack([gpu[0], host[0]]),
    "a 0-d device tensor with a host vector": lambda gpu, host: host * gpu[0],
    "writing to a 0-d host tensor": lambda gpu, host: host[0].add_(gpu[0]),
    "a host index in gather": lambda gpu, host: gpu.gather(0, host),
    "a device index into a host tensor": lambda gpu, host: host[gpu],
    "a device mask on a host tensor": lambda gpu, host: host[gpu > 0],
    "assigning host values by index": lambda gpu, host: gpu.index_put_((gpu.clone(),), host),
}

ACCEPTED = {
    "a 0-d host tensor": lambda gpu, host: gpu + host[1],
    "a host index": lambda gpu, host: gpu[host],
    "a list as index": lambda gpu, host: gpu[[2, 0]],
    "copy_": lambda gpu, host: torch.empty_like(gpu).copy_(host),
    "new_tensor": lambda gpu, host: gpu.new_tensor([4, 5]),
    "as_tensor": lambda gpu, host: torch.as_tensor(np.arange(2), device=gpu.device),
    "a factory": lambda gpu, host: torch.arange(4, device=gpu.device),
    "several results": lambda gpu, host: gpu.sort().indices,
    "a resized out": lambda gpu, host: torch.add(gpu, 1, out=gpu.new_empty(0)),
    "a new shape in place": lambda gpu, host: gpu.clone().unsqueeze_(0),
}

# The launches and syncs of each expression.
COSTS = {
    "views": (lambda gpu, host: gpu[1:].reshape(1, 2).T, 0, 0),
    "allocation": (lambda gpu, host: gpu.new_empty(5), 0, 0),
    "host work": (lambda gpu, host: host.nonzero().sum().item(), 0, 0),
    "arithmetic": (lambda gpu, host: (gpu + 1).sum(), 2, 0),
    "cast": (lambda gpu, host: gpu.float(), 1, 0),
    "item": (lambda gpu, host: gpu[0].item(), 1, 1),
    "bool": (lambda gpu, host: bool(gpu.any()), 2, 1),
    "format": (lambda gpu, host: f"{gpu[0]:d}", 1, 1),
    "equal": (lambda gpu, host: gpu.equal(gpu), 1, 1),
    "tolist": (lambda gpu, host: gpu.tolist(), 1, 1),
    "download": (lambda gpu, host: gpu.cpu(), 1, 1),
    "download by copy_": (lambda gpu, host: host.copy_(gpu), 1, 1),
    "upload": (lambda gpu, host: host.cuda(), 1, 1),
    "upload by copy_": (lambda gpu, host: gpu.copy_(host), 1, 1),
    "upload of a list": (lambda gpu, host: torch.tensor([1], device="cuda"), 1, 1),
    "non-blocking upload": (lambda gpu, host: host.to("cuda", non_blocking=True), 1, 0),
    "non-blocking copy_": (lambda gpu, host: gpu.copy_(host, non_blocking=True), 1, 0),
    "a number assigned to a slice": (lambda gpu, host: gpu.__setitem__(slice(2), 5), 1, 0),
    "a number assigned to an element, which is an upload": (lambda gpu, host: gpu.__setitem__(0, 5), 1, 1),
    "nonzero": (lambda gpu, host: gpu.nonzero(), 1, 1),
    "unique": (lambda gpu, host: gpu.unique(), 1, 1),
    "unique_consecutive": (lambda gpu, host: gpu.unique_consecutive(), 1, 1),
    "bincount": (lambda gpu, host: gpu.bincount(), 1, 1),
    "masked_select": (lambda gpu, host: gpu.masked_select(gpu > 0), 2, 1),
    "device index": (lambda gpu, host: gpu[gpu], 1, 0),
    "host index": (lambda gpu, host: gpu[host], 1, 1),
    "mask": (lambda gpu, host: gpu[gpu > 0], 2, 1),
    "repeat_interleave": (lambda gpu, host: torch.repeat_interleave(gpu), 1, 1),
    "sized repeat_interleave": (lambda gpu, host: torch.repeat_interleave(gpu, output_size=3), 1, 0),
}


@pytest.fixture(params=[False, True], ids=["normal", "inference"])
def _either_mode(request):
    """Operators reach the pretend device in a different form in inference mode."""
    with torch.inference_mode(request.param):
        yield


def vector(device="cpu"):
    return torch.tensor([2, 0, 1], device=device)


def network():
    return nn.Sequential(nn.Conv2d(3, 4, 3), nn.BatchNorm2d(4), nn.ReLU(), nn.Flatten(), nn.Linear(16, 2)).eval()


@pytest.mark.usefixtures("_either_mode")
@pytest.mark.parametrize("case", REFUSED)
def test_mixed_devices_are_refused(case, cuda):
    REFUSED[case](vector(), vector())
    with pytest.raises(RuntimeError, match="device"):
        REFUSED[case](vector(cuda), vector())


@pytest.mark.usefixtures("_either_mode")
@pytest.mark.parametrize("case", ACCEPTED)
def test_what_cuda_accepts_gives_the_cpu_result_on_the_device(case, cuda):
    result = ACCEPTED[case](vector(cuda), vector())
    expected = ACCEPTED[case](vector(), vector())
    assert (result.device, result.is_cuda, result.is_cpu) == (cuda, True, False)
    assert (result.shape, result.tolist()) == (expected.shape, expected.tolist())


@pytest.mark.parametrize("convert", [lambda tensor: tensor.numpy(), np.asarray])
def test_numpy_needs_a_download(convert, cuda):
    with pytest.raises(TypeError, match="can't convert cuda:0"):
        convert(vector(cuda))
    assert convert(vector(cuda).cpu()).tolist() == [2, 0, 1]
    assert vector(cuda).numpy(force=True).tolist() == [2, 0, 1]


def test_a_cpu_generator_is_refused(cuda):
    with pytest.raises(RuntimeError, match="generator"):
        torch.rand(3, device=cuda, generator=torch.Generator())
    with pytest.raises(RuntimeError, match="generator"):
        torch.zeros(3, device=cuda).normal_(generator=torch.Generator())


def test_views_share_values_and_transfers_do_not(cuda):
    host = vector()
    tensor = host.to(cuda)
    downloaded = tensor.cpu()
    with torch.inference_mode():
        tensor[1:].add_(10)
    assert tensor.tolist() == [2, 10, 11]
    assert host.tolist() == downloaded.tolist() == [2, 0, 1]


@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
@pytest.mark.parametrize("duplicate", [lambda model: model, copy.deepcopy, lambda x: pickle.loads(pickle.dumps(x))])
def test_a_module_moves_to_the_device_and_back(mode, duplicate, cuda):
    model = network()
    images = torch.rand(2, 3, 4, 4)
    expected = model(images).detach()
    model = duplicate(model.to("cuda"))
    assert {tensor.device for tensor in model.state_dict().values()} == {cuda}
    assert all(isinstance(parameter, nn.Parameter) for parameter in model.parameters())
    with mode():
        torch.testing.assert_close(model(images.to(cuda)).cpu(), expected, atol=1e-2, rtol=0)  # A GPU may use TF32.
        with pytest.raises(RuntimeError):
            model(images)
    torch.testing.assert_close(model.cpu()(images), expected)


@pytest.mark.parametrize("location", [None, "cpu"])
def test_a_saved_tensor_loads_where_it_is_asked_to(location, cuda):
    file = io.BytesIO()
    torch.save(vector(cuda), file)
    file.seek(0)
    loaded = torch.load(file, map_location=location, weights_only=True)
    assert (loaded.device.type, loaded.tolist()) == (location or "cuda", [2, 0, 1])


def test_autocast_applies_to_device_tensors_only(cuda):
    host = torch.eye(2)
    tensor = host.to(cuda)
    with torch.autocast("cuda", torch.bfloat16):
        assert (tensor @ tensor).dtype == torch.bfloat16
        assert (host @ host).dtype == torch.float32


@pytest.mark.usefixtures("_either_mode")
@pytest.mark.parametrize("case", COSTS)
def test_launches_and_syncs_are_counted(case, pretend_cuda):
    expression, launches, syncs = COSTS[case]
    tensor = vector("cuda")
    pretend_cuda.reset()
    expression(tensor, vector())
    assert (pretend_cuda.launches, pretend_cuda.syncs) == (launches, syncs)


def test_the_counts_name_operators_and_lines(pretend_cuda):
    def read_sum():
        return torch.ones(2, device="cuda").sum().item()

    read_sum()
    read_sum()
    assert pretend_cuda.operators == {"ones": 2, "sum": 2, "_local_scalar_dense": 2}
    assert pretend_cuda.sync_sites == {f"test_pretend_cuda.py:{read_sum.__code__.co_firstlineno + 1}": 2}


@pytest.mark.usefixtures("pretend_cuda")
def test_what_cannot_be_pretended_is_refused():
    with pytest.raises(NotImplementedError, match="real_cuda"):
        torch.ones(2, device="cuda", requires_grad=True).sum().backward()
    with pytest.raises(RuntimeError, match="invalid device ordinal"):
        vector("cuda:1")


@pytest.mark.usefixtures("can_pretend")
def test_torch_works_as_before_after_the_block():
    was_available = torch.cuda.is_available()
    with PretendCuda():
        tensor = vector("cuda")
    with pytest.raises(RuntimeError, match="outside the `with PretendCuda"):
        tensor + 1
    assert torch.cuda.is_available() == was_available
    assert torch.backends.cudnn.enabled

    model = network()
    weight = model[0].weight
    optimizer = torch.optim.AdamW(model.parameters())
    model.double()(torch.rand(2, 3, 4, 4).double()).sum().backward()
    optimizer.step()
    assert model[0].weight is weight
    assert weight.grad is not None
