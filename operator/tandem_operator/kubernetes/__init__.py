"""The plan, carried out with pods.

    controller   kopf's events put a service's name on the `queue`; the `lease`'s holder works it
    reconcile    reads the service and its children through `client`, and writes what these two return:
      changes    which objects to apply, create or delete (built by `children` and `pods`)
      status     the conditions, with the one `problem` most worth telling

Only controller, lease, reconcile and client have effects. The rest are pure functions over plain objects.
"""
