defaults: [shared, tuning, _self_]

result: null  # a folder that `costmodel tune` wrote; without it the task is tuned first, or its stored result is taken
out: ???  # a folder for the source and launcher.py; with module= on a CPU, also for the whole network and its loader.py
whole: auto  # whether to export the whole of a module=; auto warns if it cannot be, and true fails
# It also takes every option of `costmodel tune`.
