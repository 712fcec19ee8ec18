"""The text that `verify` prints. It names no host and no path of the user's, so it can go into a bug report."""

import collections
import json
import platform
import socket

import deepspeed
import torch
import torch.distributed as dist

from .. import __version__
from .check import Finding, Result, from_all_ranks
from .config import Config
from .twin import weight_dtype


def installation(device: torch.device) -> list[str]:
    """Every rank must call it."""
    versions = {
        "deepspeed_ext": __version__,
        "DeepSpeed": deepspeed.__version__,
        "torch": torch.__version__,
        "Python": platform.python_version(),
    }
    hardware = f"{device.type} ({platform.machine()})"
    if device.type == "cuda":
        hardware = torch.cuda.get_device_name(device)
        versions["CUDA" if torch.version.cuda else "HIP"] = str(torch.version.cuda or torch.version.hip)
        if dist.get_backend() == "nccl":
            versions["NCCL"] = ".".join(map(str, torch.cuda.nccl.version()))
    software = ", ".join(f"{name} {version}" for name, version in versions.items())
    hosts, devices, softwares = zip(
        *from_all_ranks((socket.gethostname(), (hardware, device.index), software)), strict=True
    )
    kinds = collections.Counter(name for name, _ in devices)
    lines = [
        *sorted(set(softwares)),
        f"Ranks: {', '.join(f'{count} on {name}' for name, count in kinds.items())}. "
        f"Hosts: {len(set(hosts))}. Backend: {dist.get_backend()}.",
    ]
    if len(hosts) == 1:
        lines.append("One rank sends nothing. Run with --ranks 2 to check the collectives too.")
    elif device.type != "cpu" and len(set(zip(hosts, devices, strict=True))) < len(hosts):
        lines.append("Ranks with the same device number on one host may share it, and then the times mean little.")
    return lines


def title(config: Config) -> str:
    stage = config.get("zero_optimization", {}).get("stage", 0)
    return f"ZeRO stage {stage}, {str(weight_dtype(config)).removeprefix('torch.')}"


def setting(config: Config, left_out: list[str]) -> list[str]:
    shown = json.loads(
        json.dumps(config), object_hook=lambda block: {k: v for k, v in block.items() if "path" not in k}
    )
    return [
        "",
        title(config),
        f"  Config: {json.dumps(shown)}",
        *[f"  Left out: {', '.join(left_out)}"] * bool(left_out),
    ]


def findings(result: Result) -> list[str]:
    lines = [f"{'':46}largest relative difference (allowed: {result.tolerance:.1e})", *map(_finding, result.findings)]
    lines.append(f"  {'':16}{'ms per update':>16}{'peak MiB':>12}")
    for name, cost in result.costs.items():
        peak = "unknown" if cost.peak_bytes is None else f"{cost.peak_bytes / 2**20:.0f}"
        lines.append(f"  {name:16}{1e3 * cost.seconds:16.1f}{peak:>12}")
    notes = list(result.notes)
    if result.agrees and not all(finding.agrees for finding in result.findings):
        notes.append("A row that says 'differ' is for information, and is no fault of deepspeed_ext.")
    return [*lines, *(f"  {note}" for note in notes)]


def _finding(finding: Finding) -> str:
    word = "agree" if finding.agrees else "MISMATCH" if finding.decides else "differ"
    place = "" if finding.agrees else f" at {finding.difference.place}"
    return f"  {word:9}{finding.subject:35} {finding.difference.size:.1e}{place}"


def block(lines: list[str], verdict: str) -> str:
    return "\n".join(["", "For a bug report, paste this block:", "```", *lines, "", verdict, "```"])
