import os
import subprocess
import sys

import pytest
import threadpoolctl
from support.checks import run_python, split

import cnn
from cnn.core import runtime

threaded = pytest.mark.skipif(
    sys.platform != "linux" or not runtime.engine.openmp or len(os.sched_getaffinity(0)) < 2,
    reason="needs OpenMP and two CPUs",
)


def default_threads(before="", **variables):
    env = {key: value for key, value in os.environ.items() if key != "OMP_NUM_THREADS"}
    code = f"import os\n{before}\nimport cnn\nprint(cnn.get_num_threads())"
    return int(run_python(code, env=env | variables))


@threaded
def test_the_default_respects_affinity_quotas_and_omp_num_threads():
    available = min([len(os.sched_getaffinity(0)), *runtime.cpu_quotas()])
    assert default_threads() == default_threads(OMP_NUM_THREADS="1000") == available
    assert default_threads(OMP_NUM_THREADS="1") == 1
    assert default_threads("os.sched_setaffinity(0, [min(os.sched_getaffinity(0))])") == 1


@pytest.mark.parametrize(
    ("group", "files", "expected"),
    [
        ("0::/", {"cpu.max": "max 100000"}, []),
        ("0::/", {"cpu.max": "250000 100000"}, [2]),
        ("0::/", {"cpu.max": "10000 100000"}, [1]),
        ("0::/a/b", {"a/cpu.max": "300000 100000", "a/b/cpu.max": "800000 100000"}, [3, 8]),
        ("0::/outside", {"cpu.max": "400000 100000"}, [4]),
        ("3:cpu,cpuacct:/a", {"cpu/cpu.cfs_quota_us": "200", "cpu/cpu.cfs_period_us": "100"}, [2]),
        ("3:cpu:/", {"cpu/cpu.cfs_quota_us": "-1", "cpu/cpu.cfs_period_us": "100"}, []),
        ("4:cpuset:/", {"cpu/cpu.cfs_quota_us": "200", "cpu/cpu.cfs_period_us": "100"}, []),
    ],
)
def test_container_quotas_are_read(tmp_path, group, files, expected):
    for name, text in (files | {"groups": group}).items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(text + "\n")
    assert list(runtime.cpu_quotas(str(tmp_path), str(tmp_path / "groups"))) == expected


@threaded
def test_threadpoolctl_limits_take_effect():
    code = """
        import os, numpy as np, threadpoolctl, cnn

        def threads_started():
            before = len(os.listdir("/proc/self/task"))
            cnn.Conv2d(8, 8, 3)(np.ones((16, 8, 32, 32), np.float32))
            return len(os.listdir("/proc/self/task")) - before

        cnn.set_num_threads(2)
        with threadpoolctl.threadpool_limits(1):
            print(cnn.get_num_threads(), threads_started())
        print(cnn.get_num_threads(), threads_started())
    """
    assert run_python(code, env=os.environ | {"OMP_NUM_THREADS": "2"}).split() == [*"1021"]


@threaded
def test_set_num_threads_sets_the_count():
    with threadpoolctl.threadpool_limits(64, "openmp"), split(threads=5):
        assert cnn.get_num_threads() == 5
    with pytest.raises(ValueError, match="the number of threads must be at least 1, not 0"):
        cnn.set_num_threads(0)


def test_an_unknown_kernel_set_is_an_error():
    command, env = [sys.executable, "-c", "import cnn"], os.environ | {"CNN_ISA": "sse9"}
    done = subprocess.run(command, capture_output=True, text=True, env=env)
    assert done.returncode and "CNN_ISA='sse9' is not a kernel set; choose from" in done.stderr


@pytest.mark.parametrize(
    ("cpu_runs_it", "problem"), [(False, "not supported by this CPU"), (True, "not built")]
)
def test_an_unavailable_kernel_set_is_an_error(monkeypatch, cpu_runs_it, problem):
    monkeypatch.setattr(runtime, "supported_kernel_sets", lambda: ["baseline"])
    monkeypatch.setattr(runtime.engine, "cpu_supports", lambda name: cpu_runs_it)
    with pytest.raises(ValueError, match=f"is {problem}; choose from baseline"):
        runtime.use_kernel_set("avx512")


@pytest.mark.parametrize(
    ("channels", "expected"),
    [([3, 8], "avx2"), ([9], "avx512"), ([6, 16], "avx512"), ([], "avx512")],
)
def test_avx512_hands_narrow_networks_to_avx2(monkeypatch, channels, expected):
    monkeypatch.setattr(runtime, "kernel_set", "avx512")
    monkeypatch.setattr(runtime, "load_kernels", str)
    monkeypatch.setattr(runtime.engine, "splits_avx512", False)
    assert runtime.kernels_for(channels) == expected
    monkeypatch.setattr(runtime.engine, "splits_avx512", True)
    assert runtime.kernels_for(channels) == ("avx2" if channels == [6, 16] else expected)


@threaded
def test_set_num_threads_overrules_an_earlier_limit_on_openmp():
    code = """
        import threadpoolctl, cnn

        threadpoolctl.threadpool_limits(1)  # as torch.set_num_threads does
        cnn.set_num_threads(2)
        print(cnn.get_num_threads())
    """
    assert run_python(code, env=os.environ | {"OMP_NUM_THREADS": "2"}).split() == ["2"]
