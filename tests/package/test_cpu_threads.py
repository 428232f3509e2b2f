"""The threads of the CPU kernels: forks, concurrent callers, and how many there are."""

import os
import sys

import pytest
from processes import COMMON, compile_program, python_path, run

pytestmark = pytest.mark.host

PRELUDE = """
import ctypes, os, signal, threading
import numpy as np, paddle

paddle.set_device("cpu")
x = paddle.to_tensor(np.ones([256, 8192], "float32"))

def call_op():
    import paddle_fused
    assert np.allclose(paddle_fused.swiglu(x).numpy(), 0.7310586)

def threads_of_a_call():
    import paddle_fused
    before = len(os.listdir("/proc/self/task"))
    call_op()
    return 1 + len(os.listdir("/proc/self/task")) - before

def use_openmp():
    region = ctypes.CFUNCTYPE(None, ctypes.c_void_p)(lambda _: None)
    ctypes.CDLL("libgomp.so.1").GOMP_parallel(region, None, 3, 0)

def in_child(function):
    if (child := os.fork()) == 0:
        signal.alarm(60)  # turns a hang into a failure
        os._exit(function())
    return os.waitstatus_to_exitcode(os.waitpid(child, 0)[1])
"""


def run_script(script, threads=3):
    settings = dict(PYTHONPATH=python_path(), PADDLE_FUSED_NUM_THREADS=threads)
    run(sys.executable, "-c", PRELUDE + script, cwd="/", **settings)


@pytest.mark.parametrize(
    "before_fork", ["use_openmp()", "import paddle_fused; use_openmp()", "call_op()"]
)
def test_a_forked_child_runs_ops_on_threads_of_its_own(before_fork):
    run_script(f"{before_fork}\nassert in_child(threads_of_a_call) == 3\ncall_op()")


def test_the_default_thread_count_follows_each_process_s_affinity():
    script = """
def on_one_core():
    os.sched_setaffinity(0, [min(os.sched_getaffinity(0))])
    return threads_of_a_call()

assert threads_of_a_call() <= min(len(os.sched_getaffinity(0)), 16)
assert in_child(on_one_core) == 1
"""
    run_script(script, threads=None)


POOL_PROGRAM = """
#include <sys/wait.h>
#include <unistd.h>

#include <atomic>
#include <cassert>
#include <thread>
#include <vector>

#include "common/cpu.h"

constexpr int kCostly = 1 << 20;

void visit_each_index_once() {
  std::vector<int> visits(37);
  pf::cpu::parallel_for(visits.size(), kCostly, [&](int64_t first, int64_t last) {
    for (int64_t i = first; i < last; ++i) ++visits[i];
  });
  assert(visits == std::vector<int>(37, 1));
}

void throw_from_part(int culprit) {
  std::atomic<int> parts_run{0};
  try {
    pf::cpu::parallel_for(4, kCostly, [&](int64_t first, int64_t) {
      ++parts_run;
      if (first == culprit) throw culprit;
    });
    assert(false);
  } catch (int thrown) {
    assert(thrown == culprit && parts_run == 4);
  }
}

void fork_and_visit() {
  if (fork() == 0) {
    alarm(60);
    visit_each_index_once();
    _exit(0);
  }
  int status;
  wait(&status);
  assert(status == 0);
}

int main() {
  alarm(300);
  std::atomic<bool> done{false};
  std::vector<std::thread> callers;
  for (int culprit = 0; culprit < 4; ++culprit) {
    callers.emplace_back([&done, culprit] {
      for (int round = 0; round < 200 || !done; ++round) {
        visit_each_index_once();
        throw_from_part(culprit);
      }
    });
  }
  for (int round = 0; round < 20; ++round) fork_and_visit();
  done = true;
  for (std::thread& caller : callers) caller.join();
}
"""


def test_the_pool_serves_concurrent_callers_through_exceptions_and_forks(tmp_path):
    sources = (COMMON / name for name in ("cpu.cc", "cpu_quota.cc", "thread_pool.cc"))
    program = compile_program(tmp_path / "pool.cc", POOL_PROGRAM, "g++", "-pthread", *sources)
    run(program, cwd=tmp_path, PADDLE_FUSED_NUM_THREADS=4)


@pytest.mark.parametrize("asked, parts", [(None, 1), (3, 3)])
def test_the_quota_limits_the_default_but_not_the_users_wish(tmp_path, asked, parts):
    text = """
    #include <cstdio>
    #include "common/cpu.h"
    #include "common/cpu_quota.h"
    int pf::cpu::cores_in_quota(const std::string&) { return 1; }
    int main() { pf::cpu::parallel_for(64, 1 << 20, [](int64_t, int64_t) { std::puts("part"); }); }
    """
    sources = COMMON / "cpu.cc", COMMON / "thread_pool.cc"
    program = compile_program(tmp_path / "parts.cc", text, "g++", "-pthread", *sources)
    assert run(program, cwd=tmp_path, PADDLE_FUSED_NUM_THREADS=asked).count("part") == parts


@pytest.fixture(scope="module")
def print_quota(tmp_path_factory):
    text = """
    #include <cstdio>
    #include "common/cpu_quota.h"
    int main(int, char** arguments) { std::printf("%d", pf::cpu::cores_in_quota(arguments[1])); }
    """
    source = tmp_path_factory.mktemp("quota") / "quota.cc"
    return compile_program(source, text, "g++", COMMON / "cpu_quota.cc")


def v1(folder, quota, period=100000):
    return {f"{folder}/cpu.cfs_quota_us": quota, f"{folder}/cpu.cfs_period_us": period}


UNLIMITED = 2**31 - 1
QUOTAS = {
    "v2": ("0::/", {"cpu.max": "400000 100000"}, 4),
    "v2_unlimited": ("0::/", {"cpu.max": "max 100000"}, UNLIMITED),
    "v2_rounds_up": ("0::/", {"cpu.max": "75000 50000"}, 2),
    "v2_under_one_core": ("0::/", {"cpu.max": "10000 100000"}, 1),
    "v2_tighter_parent": ("0::/a/b", {"a/cpu.max": "3000 1000", "a/b/cpu.max": "5000 1000"}, 3),
    "v2_tighter_child": ("0::/a/b:c", {"a/cpu.max": "3000 1000", "a/b:c/cpu.max": "2000 1000"}, 2),
    "v1": ("4:memory:/x\n3:cpu,cpuacct:/a\n0::/", v1("cpu/a", 250000), 3),
    "v1_unlimited": ("3:cpu:/", v1("cpu", -1), UNLIMITED),
    "v1_group_at_the_mount_point": ("3:cpuacct,cpu:/docker/abc", v1("cpu", 200000), 2),
    "v1_other_controller": ("5:cpuset:/a\n3:cpu:/", v1("cpu/a", 100000), UNLIMITED),
    "no_cgroups": ("", {}, UNLIMITED),
}


@pytest.mark.parametrize("memberships, groups, cores", QUOTAS.values(), ids=QUOTAS)
def test_a_containers_quota_is_read(print_quota, tmp_path, memberships, groups, cores):
    files = {os.path.join("sys/fs/cgroup", name): text for name, text in groups.items()}
    for name, text in {"proc/self/cgroup": memberships, **files}.items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(f"{text}\n")
    assert int(run(print_quota, tmp_path, cwd=tmp_path)) == cores
