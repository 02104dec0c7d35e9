"""The fake GPU must reject what a real GPU rejects.

`benchmarks/gpu_check.sh rehearse` runs the CUDA tests on the fake GPU.
"""

from processes import run_python


def test_fake_gpu_rejects_mixed_devices_numpy_and_sync_during_capture():
    script = """
        import pytest, fake_gpu, torch
        fake_gpu.install()
        gpu, cpu = torch.ones(2, 4, device="cuda"), torch.ones(2, 4)
        assert (gpu + gpu).is_cuda and (gpu + gpu).cpu().sum() == 16
        for mix_devices in (lambda: gpu + cpu, lambda: gpu @ cpu.T, lambda: cpu[gpu[0].long()]):
            with pytest.raises(RuntimeError, match="one device"):
                mix_devices()
        with pytest.raises(ValueError, match="cuda:0"):
            torch.ops.dclmdb.fused_loss(gpu, gpu, cpu)
        with pytest.raises((TypeError, RuntimeError)):
            gpu.numpy()
        for read in (gpu.tolist, gpu.cpu, gpu.nonzero, gpu.sum().item, lambda: gpu[gpu > 0]):
            with pytest.raises(RuntimeError, match="capture"), torch.cuda.graph(None):
                read()
        assert torch.ops.dclmdb.fused_loss(gpu, gpu, gpu).is_cuda
        from dclmdb_ext.ops import backend_name
        assert backend_name("cuda") == backend_name("cpu")"""
    result = run_python(script)
    assert result.returncode == 0, result.stderr
