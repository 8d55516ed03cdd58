"""A denoising diffusion model with an average of its weights, a schedule, checkpointing and channels-last.

Options: --gpu a100 --through-epoch
"""

import torch
from diffusers import DDPMScheduler, UNet2DModel
from torch.optim.swa_utils import AveragedModel, get_ema_multi_avg_fn
from torch.utils.data import DataLoader

model = UNet2DModel(sample_size=64, block_out_channels=(64, 128, 128, 256))
model.enable_gradient_checkpointing()
model.to("cuda", memory_format=torch.channels_last)
average = AveragedModel(model, multi_avg_fn=get_ema_multi_avg_fn(0.999))
noising = DDPMScheduler()
loader = DataLoader(torch.rand(512, 3, 64, 64), 32, shuffle=True, num_workers=2, persistent_workers=True)
optimizer = torch.optim.AdamW(model.parameters(), 1e-4, fused=True)
schedule = torch.optim.lr_scheduler.OneCycleLR(optimizer, 1e-4, total_steps=1000)

for epoch in range(50):
    for images in loader:
        images = images.cuda(non_blocking=True)
        noise = torch.randn_like(images)
        times = torch.randint(0, 1000, (len(images),), device=images.device)
        with torch.autocast("cuda", torch.bfloat16):
            loss = torch.nn.functional.mse_loss(model(noising.add_noise(images, noise, times), times).sample, noise)
        loss.backward()
        optimizer.step()
        schedule.step()
        optimizer.zero_grad(set_to_none=True)
        average.update_parameters(model)
    noising.set_timesteps(4)
    sample = torch.randn(16, 3, 64, 64, device="cuda")
    with torch.no_grad():
        for time in noising.timesteps:
            sample = noising.step(average(sample, time).sample, time, sample).prev_sample
    torch.save(average.state_dict(), f"epoch{epoch}.pt")
