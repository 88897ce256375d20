defaults: [shared, _self_]

limit_s: 25  # for all the checks together; raise it on a busy host
