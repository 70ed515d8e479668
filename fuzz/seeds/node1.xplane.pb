
®/device:GPU:1u€€€€€€€€Stream #14(Compute)è"€Â×/€Â×/"*size:64"6€Êµî€Â×/""!*regs:8 grid:4,1,1 block:8,1,1)€€€€€€€XLA Modulesè"€Â×/€Êµî"	MemcpyH2D"
fusion"jit_step*memcpy_details*correlation_id*kernel_details
ª	/host:CPU9€€€€€€€€pythonè"€áë€Œ"€ğğäÀ–±""$train.py:3 step"cuLaunchKernel*correlation_id*
process_id2(
<Task Environment*profile_start_time2€€¼§¦÷Ï¤"node1