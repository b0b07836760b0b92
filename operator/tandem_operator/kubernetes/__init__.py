"""The plan and the autoscaler, carried out with pods.

    controller   kopf's events fill the `cache` and the `queue` of services; the `lease`'s holder works it
    scaler       reads `samples` from Prometheus or a worker's `ranks`, asks the autoscaler, leaves advice
    reconcile    looks at a service in the cache, and writes through `client` what these return:
      rollout    the target: which revision should run, and with `sizes` how many of it
      changes    which objects to apply, create or delete (built by `children` and `pods`)
      status     the conditions, with the one `problem` most worth telling

They see a worker as one object, however many pods it has (`groups`).

Rollout, sizes, changes and status are pure functions over plain objects. All that they remember is on the
objects, so a new operator goes on where the last one stopped.
"""
