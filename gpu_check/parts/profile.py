"""torch's profile of training steps with the fused kernels."""

from torch import profiler

from gpu_check.check import Check
from gpu_check.report import fenced
from gpu_check.samples import large_frames, small_frames
from gpu_check.training import configure, train

_WAIT, _WARM_UP, _ACTIVE = 2, 1, 3
_ROWS = 15


def run(check: Check) -> None:
    activities = [profiler.ProfilerActivity.CPU, *([profiler.ProfilerActivity.CUDA] if check.on_gpu else [])]
    measure = "self_device_time_total" if check.on_gpu else "self_cpu_time_total"
    schedule = profiler.schedule(wait=_WAIT, warmup=_WARM_UP, active=_ACTIVE, repeat=1)
    for name, batch in {"small": small_frames()[:10], "large": large_frames(8)}.items():
        frames = batch * (_WAIT + _WARM_UP + _ACTIVE)
        config = configure(name, frames, check.device, "fused", batch_size=len(batch), epochs=1)
        with profiler.profile(activities=activities, schedule=schedule) as profile:
            train(config, lambda _: profile.step())
        trace = check.out / f"trace-{name}.json.gz"
        profile.export_chrome_trace(str(trace))
        events = profile.key_averages()
        check.note(f"{_ACTIVE} steps of {sum(map(len, batch))} atoms each, whose timeline is `{trace.name}`:")
        check.note(fenced(events.table(sort_by=measure, row_limit=_ROWS, max_name_column_width=45)))
        check.expect(f"the profiler saw work on {check.device}", any(getattr(event, measure) > 0 for event in events))
