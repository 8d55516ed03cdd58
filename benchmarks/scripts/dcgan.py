"""A Wasserstein GAN with a gradient penalty, in the idioms of 2018: Variables, legacy tensor types and `.data`.

Options: --gpu t4
"""

import numpy as np
import torch
from torch import autograd, nn
from torch.autograd import Variable
from torchvision.utils import save_image

Tensor = torch.cuda.FloatTensor if torch.cuda.is_available() else torch.FloatTensor


def initialize(module):
    if "Conv" in type(module).__name__:
        module.weight.data.normal_(0.0, 0.02)


generator = nn.Sequential(
    nn.ConvTranspose2d(100, 256, 4), nn.BatchNorm2d(256), nn.ReLU(True), nn.Upsample(scale_factor=4),
    nn.ConvTranspose2d(256, 3, 4, 2, 1), nn.Tanh(),
).cuda()  # fmt: skip
critic = nn.Sequential(
    nn.utils.spectral_norm(nn.Conv2d(3, 64, 4, 2, 1)), nn.LeakyReLU(0.2, True), nn.Conv2d(64, 128, 4, 2, 1),
    nn.InstanceNorm2d(128), nn.Dropout2d(0.2), nn.Conv2d(128, 1, 8), nn.Flatten(),
).cuda()  # fmt: skip
generator.apply(initialize)
critic.apply(initialize)
generator_optimizer = torch.optim.Adam(generator.parameters(), 1e-4, betas=(0.5, 0.9))
critic_optimizer = torch.optim.RMSprop(critic.parameters(), 1e-4)

for iteration in range(100_000):
    real = Variable(torch.rand(64, 3, 32, 32).type(Tensor))
    noise = Variable(Tensor(np.random.normal(size=(64, 100, 1, 1))))
    mix = Tensor(64, 1, 1, 1).uniform_()
    between = (mix * real.data + (1 - mix) * generator(noise).data).requires_grad_()
    (slopes,) = autograd.grad(critic(between), between, real.new(64, 1).fill_(1), create_graph=True)
    penalty = ((slopes.view(64, -1).norm(2, dim=1) - 1) ** 2).mean()
    critic_loss = critic(generator(noise).detach()).mean() - critic(real).mean() + 10 * penalty
    critic.zero_grad()
    critic_loss.backward()
    critic_optimizer.step()
    if iteration % 5 == 4:
        generator.zero_grad()
        critic(generator(noise)).mean().backward(torch.tensor(-1.0).cuda())
        generator_optimizer.step()
        print(f"[{iteration}] {critic_loss.data.cpu().numpy():.3f}")
        save_image(generator(noise).data[:25], f"{iteration}.png", nrow=5, normalize=True)
