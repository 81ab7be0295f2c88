"""Timing that a noisy machine treats fairly: the contenders take turns, and each keeps its best time."""

import os
import platform
import time
from collections.abc import Callable
from pathlib import Path

import torch
import transformers


def seconds(work: Callable[[], object]) -> float:
    if torch.cuda.is_available():
        torch.cuda.synchronize()
    start = time.perf_counter()
    work()
    if torch.cuda.is_available():
        torch.cuda.synchronize()
    return time.perf_counter() - start


def best_times(contenders: dict[str, Callable[[], object]], rounds: int) -> dict[str, float]:
    turns = [{name: seconds(work) for name, work in contenders.items()} for _ in range(rounds)]
    return {name: min(turn[name] for turn in turns) for name in contenders}


def describe_machine(device: torch.device) -> str:
    cpuinfo = Path("/proc/cpuinfo")
    lines = cpuinfo.read_text().splitlines() if cpuinfo.exists() else []
    cpu = next((line.split(": ")[1] for line in lines if line.startswith("model name")), platform.machine())
    hardware = (
        torch.cuda.get_device_name(device) if device.type == "cuda" else f"{cpu}, {os.cpu_count()} cores"
    )
    return f"{hardware}; torch {torch.__version__}, transformers {transformers.__version__}"
