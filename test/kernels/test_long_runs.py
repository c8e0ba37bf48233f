"""The buffer pool over many steps and shapes, across fork, and when memory runs out; and one very large tensor."""

import os
import random
import textwrap

import pytest
import torch
import torch.nn.functional as F
from helpers import assert_close, mkldnn, routed, run_python, small_network

import torch_mkldnn_ext as ext
from torch_mkldnn_ext._native import ops


def test_steps_leak_no_buffer_and_the_cache_can_be_emptied():
    model, x = ext.to_mkldnn(small_network()), mkldnn(torch.randn(2, 3, 32, 32))
    usage = []
    for _ in range(30):
        model.zero_grad()
        model(x).sum().backward()
        usage.append(ops.pool_usage())
    assert usage[-1] == usage[9]
    mkldnn(torch.empty(1 << 26))
    ext.empty_cache()
    assert ops.pool_usage()[1] <= max(held for _, held in usage)


def test_the_pool_does_not_grow_with_the_number_of_shapes():
    conv, rng = ext.to_mkldnn(torch.nn.Conv2d(16, 16, 3)), random.Random(0)
    ext.empty_cache()
    before = ops.pool_usage()[1]
    conv(torch.randn(2, 16, 64, 64)).sum().backward()
    largest = ops.pool_usage()[1] - before
    for _ in range(600):
        conv(torch.randn(2, 16, rng.randint(8, 64), rng.randint(8, 64))).sum().backward()
    assert ops.pool_usage()[1] - before <= 2 * largest + (4 << 20)


POOL_STEPS = """
    import os, resource, threading, time, torch, torch_mkldnn_ext
    torch.set_num_threads(1)
    model = torch_mkldnn_ext.to_mkldnn(torch.nn.Sequential(torch.nn.Conv2d(1, 64, 1), torch.nn.Conv2d(64, 1, 1)))
    held = lambda: torch.ops._mkldnn_ext.pool_usage()[1] >> 20
    resident = lambda: int(open("/proc/self/statm").read().split()[1]) * resource.getpagesize() >> 20

    def train(batch, steps=1):
        for _ in range(steps):
            model(torch.ones(batch, 1, 64, 64)).sum().backward()
"""


def run_steps(source):
    run_python(textwrap.dedent(POOL_STEPS) + textwrap.dedent(source))


def test_memory_returns_when_the_steps_get_smaller():
    run_steps("""
        train(1)
        train(100)
        peak = resident()
        assert held() >= 100
        train(1, 40)
        assert held() <= 8 and resident() <= peak - 90
    """)


@pytest.mark.parametrize("small_steps", [5, 60])
def test_the_pool_keeps_what_alternating_steps_need(small_steps):
    run_steps(f"""
        for epoch in range(4):
            train(50)
            peak = held()
            train(1, {small_steps})
            assert held() >= peak or (epoch == 0 and {small_steps} > 16)
    """)


def test_an_idle_process_gets_its_memory_back_and_so_does_its_child():
    run_steps("""
        train(1)
        child = os.fork()
        train(100)
        for _ in range(600):
            time.sleep(0.1)
            if held() <= 8:
                break
        if child == 0:
            os._exit(held() > 8)
        assert held() <= 8 and os.wait()[1] == 0
    """)


def test_training_needs_no_file_and_threads_keep_little():
    run_steps("""
        train(1)
        mappings = lambda: len(open("/proc/self/maps").readlines())
        before, done = mappings(), threading.Event()
        for _ in range(20):
            served = threading.Event()
            threading.Thread(target=lambda: (train(16), served.set(), done.wait()), daemon=True).start()
            assert served.wait(60)
        assert mappings() - before < 20 * 10
        done.set()
        for thread in set(threading.enumerate()) - {threading.current_thread()}:
            thread.join()
        for limit in (resource.RLIMIT_FSIZE, resource.RLIMIT_NOFILE):
            resource.setrlimit(limit, (0, resource.getrlimit(limit)[1]))
        train(32)
    """)


def test_a_failed_allocation_is_an_ordinary_error():
    run_python("""
        import resource, pytest, torch, torch_mkldnn_ext
        model = torch_mkldnn_ext.to_mkldnn(torch.nn.Sequential(torch.nn.Conv2d(1, 4096, 1), torch.nn.BatchNorm2d(4096)))
        small = torch.randn(2, 1, 8, 8)
        expected = model(small)
        resource.setrlimit(resource.RLIMIT_AS, (32 << 30, 32 << 30))
        with pytest.raises(torch.OutOfMemoryError, match="can't allocate memory"):
            model(torch.randn(1, 1, 2048, 2048))
        assert torch.equal(model(small), expected)
    """)


def test_a_forked_child_has_a_pool_of_its_own():
    run_python("""
        import os, torch, torch_mkldnn_ext
        torch.set_num_threads(1)
        x = torch.ones(1, 16, 64, 64).to_mkldnn()
        if os.fork() == 0:
            y = torch.conv2d(x.mul_(2), torch.ones(16, 16, 1, 1))
            os._exit(0 if y.eq(32).all() else 1)
        assert os.wait()[1] == 0 and x.eq(1).all()
    """)


def test_the_pool_maps_no_more_than_it_needs():
    run_python("""
        import resource, torch, torch_mkldnn_ext
        torch.set_num_threads(1)
        model, x = torch.nn.Conv2d(3, 32, 3), torch.randn(8, 3, 128, 128)
        model(x).sum().backward()
        limit = int(open("/proc/self/statm").read().split()[0]) * resource.getpagesize() + (300 << 20)
        resource.setrlimit(resource.RLIMIT_AS, (limit, limit))
        torch_mkldnn_ext.to_mkldnn(model)(x).sum().backward()
        torch.empty(150 << 20, dtype=torch.uint8)
    """)


def test_a_forked_child_lets_go_of_the_unused_pages():
    run_python("""
        import os, torch, torch_mkldnn_ext
        torch.set_num_threads(1)
        torch.ones(1 << 24).to_mkldnn()
        held = lambda: torch.ops._mkldnn_ext.pool_usage()[1]
        if os.fork() == 0:
            os._exit(held() > 1 << 20)
        assert os.wait()[1] == 0 and held() >= 1 << 26
    """)


def test_the_profiler_sees_the_pool():
    x = torch.ones(1 << 20)
    with torch.profiler.profile(profile_memory=True) as profile:
        x.to_mkldnn()
    changes = [event.self_cpu_memory_usage for event in profile.events()]
    assert (max(changes), min(changes)) == (x.nbytes, -x.nbytes)


@pytest.mark.skipif(not os.environ.get("TEST_LARGE"), reason="needs 20 GB of memory; set TEST_LARGE=1")
@pytest.mark.parametrize("kind", ["3x3", "1x1", "depthwise", "norm", "pool"])
def test_more_than_two_to_the_31_elements(kind):
    """The batch repeats one sample, so its last result must equal that of a batch of one."""
    weight = torch.randn(32, 1 if kind == "depthwise" else 32, *[1 if kind == "1x1" else 3] * 2, requires_grad=True)
    function = {
        "norm": lambda x: F.batch_norm(x, None, None, weight[:, 0, 0, 0], training=True).relu_(),
        "pool": lambda x: F.conv2d(F.max_pool2d(x, 2), weight),
    }.get(kind, lambda x: F.conv2d(x, weight, padding="same", groups=32 // weight.shape[1]))
    pixels, results = torch.randn(1, 256, 256, 32).bfloat16(), []
    for batch in (1, 1025):
        x = pixels.expand(batch, -1, -1, -1).to_mkldnn().movedim(-1, 1).requires_grad_()
        y = routed(function)(x)
        grad_x, grad_weight = torch.autograd.grad(y, (x, weight), y.detach())
        results.append((y[-1].detach().to_dense(), grad_x[-1].to_dense(), grad_weight / batch))
        size = x.numel()
        del x, y, grad_x
        ext.empty_cache()
    assert size > 2**31
    for large, small in zip(results[1], results[0], strict=True):
        assert_close(large, small, 1e-2)


def test_a_step_takes_torchs_own_tensors_from_the_pool_until_its_backward_ends():
    def is_pooled():
        before = ops.pool_usage()[0]
        tensor = torch.empty(1 << 20)
        return ops.pool_usage()[0] - before >= tensor.nbytes

    model, x = ext.to_mkldnn(torch.nn.Conv2d(16, 16, 1)), torch.randn(2, 16, 32, 32, requires_grad=True)
    y = model(x)
    with torch.no_grad():
        model(x)
    assert is_pooled()
    with pytest.raises(RuntimeError, match="DefaultCPUAllocator"):
        torch.empty(1 << 50)
    y.sum().backward()
    with torch.no_grad():
        model(x)
    assert not is_pooled()
