"""norm(linear(x)), linear(x)  ->  chain([x, ...])

For graphs from `torch.compile`. All between two attentions then takes one call into the kernels, and what it
passes on stays in fp32. In a step of one token for each sequence, the chain runs on through attention, its
cache and all small ops around them.
"""
