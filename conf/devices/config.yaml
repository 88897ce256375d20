defaults: [shared, _self_]

device: null  # a name, a YAML file or a [list,of,them], to show all their figures; by default every GPU is listed
