"""`tb-nanplugin scan` on a 4 GB safetensors file, beside merely reading it: `python benchmarks/scan.py`.

Each contender is a process of its own, start-up included. The file is in the page cache, which is the hardest case.
"""

import json
import os
import statistics
import subprocess
import sys
import tempfile
from pathlib import Path

import paired

TOTAL_BYTES, BLOCK_BYTES = 4 << 30, 1 << 20
READ = "import sys; f = open(sys.argv[1], 'rb', 0); b = bytearray(1 << 20)\nwhile f.readinto(b): pass"
LOAD = (
    "import sys, ml_dtypes, safetensors; f = safetensors.safe_open(sys.argv[1], 'numpy')\n"
    "for name in f.keys(): f.get_tensor(name)"
)


def write_file(path, dtype, itemsize, tensors):
    """By hand, since the library would hold it all in memory, and a child's peak starts from its parent's."""
    size = TOTAL_BYTES // tensors
    entries = {
        f"layer{n}.weight": {"dtype": dtype, "shape": [size // itemsize], "data_offsets": [n * size, (n + 1) * size]}
        for n in range(tensors)
    }
    header = json.dumps(entries).encode()
    header += b" " * (-len(header) % 8)
    block = bytes(byte & 0xBF for byte in os.urandom(BLOCK_BYTES))  # With that bit clear, every float is finite.
    with path.open("wb") as file:
        file.write(len(header).to_bytes(8, "little") + header)
        for _ in range(TOTAL_BYTES // BLOCK_BYTES):
            file.write(block)
        os.fsync(file.fileno())


def contender(arguments, peaks):
    def run():
        process = subprocess.Popen([sys.executable, *map(str, arguments)], stdout=subprocess.DEVNULL)
        _, status, usage = os.wait4(process.pid, 0)
        process.returncode = os.waitstatus_to_exitcode(status)
        assert process.returncode == 0
        peaks.append(usage.ru_maxrss / (1 << 20 if sys.platform == "darwin" else 1 << 10))

    return run


if __name__ == "__main__":
    paired.print_row("file", "contender", "seconds", "ratio to reading", "peak MB")
    paired.print_row(*["---"] * 5)
    for dtype, itemsize, tensors in [("BF16", 2, 64), ("F32", 4, 2)]:
        with tempfile.TemporaryDirectory() as folder:
            write_file(path := Path(folder, "model.safetensors"), dtype, itemsize, tensors)
            commands = {
                "reading": ["-c", READ, path],
                "its twin": ["-c", READ, path],
                "scan": ["-m", "tb_nanplugin", "scan", path],
                "get_tensor of each": ["-c", LOAD, path],
            }
            peaks = {name: [] for name in commands}
            contenders = {name: contender(command, peaks[name]) for name, command in commands.items()}
            times = paired.take_turns(contenders, rounds=3, warm_up=1)
        for name in commands:
            seconds, ratio = statistics.median(times[name]), paired.ratio(times[name], times["reading"])
            paired.print_row(f"{tensors} × {dtype}", name, seconds, ratio, round(max(peaks[name])))
