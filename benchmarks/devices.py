"""CartPole on four simulated devices and on two processes, each stopped half-way and resumed."""

import json
import os
import socket
import subprocess
import sys
import tempfile

TRAIN = ["train", "--agent=dqn", "--env=CartPole-v1", "--num_envs=8", "--schedule_steps=50000"]
TRAIN += ["--eval_steps=100%", "--eval_episodes=20", "--json", "--noprogress"]


def teams():
    """Each team's name, its devices per process, and the flags of each process."""
    yield "4 devices", 4, lambda: [["--num_devices=4"]]
    yield "2 hosts", 1, two_hosts


def two_hosts():
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        common = ["--num_hosts=2", f"--coordinator=127.0.0.1:{probe.getsockname()[1]}"]
    return [[*common, f"--host_index={index}"] for index in range(2)]


def main():
    for name, devices, flags in teams():
        variables = os.environ | {"JAX_NUM_CPU_DEVICES": str(devices)}
        with tempfile.TemporaryDirectory() as out:
            for steps in (25_000, 50_000):
                command = [
                    sys.executable,
                    "-m",
                    "bellmax",
                    *TRAIN,
                    f"--steps={steps}",
                    f"--out={out}",
                ]
                processes = [
                    subprocess.Popen([*command, *own], env=variables, stdout=subprocess.PIPE)
                    for own in flags()
                ]
                printed = [process.communicate()[0] for process in processes]
                assert not any(process.returncode for process in processes)
        summary = json.loads(printed[0].splitlines()[-1])
        print(f"{name}: {summary['evaluation']['mean_return']:.1f} in {summary['seconds']:.0f} s")


if __name__ == "__main__":
    main()
