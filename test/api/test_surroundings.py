"""A converted model where the process forks, has a small stack, or runs out of memory."""

from helpers import run_python

MODEL = """
        import torch, torch_mkldnn_ext
        from torch import nn

        def block():
            layers = nn.Conv2d(8, 16, 3), nn.BatchNorm2d(16), nn.ReLU(), nn.Conv2d(16, 16, 3), nn.GELU(), nn.Tanh()
            return torch_mkldnn_ext.to_mkldnn(nn.Sequential(*layers))
"""


def test_a_fork_while_another_thread_trains():
    run_python(f"""{MODEL}
        import os, signal, threading

        def train():
            while is_running:
                model(x).sum().backward()

        torch.set_num_threads(1)
        model, transform, x, is_running, hung = block(), block(), torch.randn(1, 8, 12, 12), True, 0
        transform(x), model(x).sum().backward()
        thread = threading.Thread(target=train)
        thread.start()
        for _ in range(150):
            if (child := os.fork()) == 0:
                signal.alarm(10)
                transform(x)
                os._exit(0)
            hung += os.waitpid(child, 0)[1] != 0
            if hung == 3:  # torch has locks too, which catch about one child in a thousand
                break
        is_running = False
        thread.join()
        assert hung < 3
    """)


def test_a_thread_with_a_small_stack():
    run_python(f"""{MODEL}
        import threading

        model, results = block(), []

        def train():
            x = torch.randn(4, 8, 40, 40, requires_grad=True)
            model(x).sum().backward()
            results.append(x.grad)

        train()
        # A frame that is too large may also jump over the guard page, so there are several sizes.
        for kilobytes in range(96, 160, 8):
            threading.stack_size(kilobytes << 10)
            thread = threading.Thread(target=train)
            thread.start()
            thread.join()
        assert len(results) == 9
    """)


def test_memory_runs_out_when_the_results_are_written():
    run_python("""
        import resource, pytest, torch, torch_mkldnn_ext

        class Multiples(torch.nn.Conv2d):
            def forward(self, x, count, error=None):
                y = super().forward(x)
                results = [y * i for i in range(count)]
                if error:
                    raise error
                return results

        model, x = torch_mkldnn_ext.to_mkldnn(Multiples(32, 32, 1)), torch.randn(4, 32, 64, 64)
        expected = model(x, 2)
        with open("/proc/self/statm") as statm:
            used = int(statm.read().split()[0]) * resource.getpagesize()
        resource.setrlimit(resource.RLIMIT_AS, (used + (100 << 20), resource.getrlimit(resource.RLIMIT_AS)[1]))
        with pytest.raises(torch.OutOfMemoryError, match="can't allocate memory"):
            model(x, 1000)
        with pytest.raises(KeyError):
            model(x, 1000, KeyError)
        assert torch.equal(model(x, 2)[1], expected[1])
    """)
