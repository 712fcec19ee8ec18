"""What lets the stacks train under DeepSpeed on CPU ranks. It applies to the stock runs as well."""

import os
import sys
from unittest import mock

if "LOCAL_RANK" in os.environ and "-c" not in sys.orig_argv:  # a rank, and not one of its workers
    import torch
    import torch.distributed.device_mesh as meshes

    if os.environ["STACK"] == "llamafactory":  # torchaudio's wheel needs CUDA
        sys.modules["torchaudio"] = mock.MagicMock(__spec__=mock.MagicMock())
    if os.environ["STACK"] == "openrlhf":  # it takes CUDA for granted
        for name in ("flash_attn", "flash_attn.bert_padding", "flash_attn.utils", "flash_attn.utils.distributed"):
            sys.modules[name] = mock.MagicMock(__spec__=mock.MagicMock())
        torch.cuda.set_device, torch.cuda.synchronize = lambda device: None, lambda: None
        torch.cuda.current_device = lambda: "cpu"
        make_mesh = meshes.init_device_mesh
        meshes.init_device_mesh = lambda device, *args, **kwargs: make_mesh("cpu", *args, **kwargs)
    import deepspeed  # noqa: F401

    sys.modules["deepspeed.comm.torch"].build_shm_op = lambda: None
    if os.environ["STACK"] != "openrlhf":  # accelerate would choose DDP
        import accelerate

        accelerate.PartialState(cpu=True)
