import nvtx


@nvtx.annotate(domain="model")
def forward():
    nvtx.mark("inside", category="debug", payload=3)


with nvtx.annotate("step"):
    forward()
nvtx.end_range(nvtx.start_range("loose", domain="model"))
nvtx.get_domain("model").get_counter("loss", float).sample(0.25)
