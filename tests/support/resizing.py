"""A DDP model that trains on a cluster of changing size, and the same run in one process."""

SETUP = """
from torch import nn
WIDTH, sizes = 8, []
class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.layers = nn.Sequential(nn.Linear(WIDTH, 300), nn.Tanh(), nn.Linear(300, 300))
    def forward(self, x):
        return self.layers(x)
def build():
    torch.manual_seed(0)
    net = Net().double()
    adam = torch.optim.Adam(net.parameters(), lr=0.01)
    return net, adam, torch.optim.lr_scheduler.LambdaLR(adam, lambda step: 0.9**step)
def batch(number):
    return torch.arange(12.0 * WIDTH, dtype=torch.double).add(number).sin().view(12, WIDTH)
def learn(model, optimizer, scheduler, x):
    optimizer.zero_grad()
    model(x).sub(x.sum(1, True)).square().mean().backward()
    optimizer.step()
    scheduler.step()
def train():
    for _ in range(3):
        learn(model, optimizer, scheduler, batch(scheduler.last_epoch)[rank::world_size])
    sizes.append(world_size)
def damped(group, bucket):
    bucket.buffer().div_(2 * group.size())
    work = dist.all_reduce(bucket.buffer(), group=group, async_op=True)
    return work.get_future().then(lambda done: done.value()[0].mul_(2))
net, optimizer, scheduler = build()
start = {name: tensor.clone() for name, tensor in net.state_dict().items()}
model = nn.parallel.DistributedDataParallel(net, bucket_cap_mb=0.1)
model.register_comm_hook(dist.group.WORLD, damped)
"""
RESYNC = "%dist_resync model optimizer scheduler train build sizes start WIDTH"

_ONE_PROCESS = """
alone = build()
alone[0].load_state_dict(start)
for number in range(3 * len(sizes)):
    learn(*alone, batch(number))
torch.testing.assert_close(model.module.state_dict(), alone[0].state_dict())
print(sizes)
"""


def train(notebook):
    notebook.on_ranks("train()")


def check_against_one_process(notebook, sizes):
    assert notebook.on_ranks(_ONE_PROCESS).text.endswith(f"] {sizes}")
