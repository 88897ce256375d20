defaults: [shared, _self_]

source: ???  # a file, folder or archive of Ansor, AutoTVM, MetaSchedule, Kernel Tuner, T4, NeuSight or aiconfigurator logs
out: ???  # the dataset that the records are added to
networks: null  # a CSV file with network, task and weight, or TenSet's network_info; with it, source may be left out
device: null  # the name of the device that measured them; TVM's logs do not say
task: null  # a name for the task of a Kernel Tuner or T4 file; by default the kernel's, or the file's
