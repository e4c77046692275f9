"""Every way for a refusal to end, or not to end, a part of a job. Each error's text says which it is."""

import asyncio
import concurrent.futures
import contextlib
import io
import multiprocessing
import subprocess
import sys
import threading
import unittest
import wsgiref.handlers

from localneuron.errors import DeviceError


def refuse(name):
    error = DeviceError(name, cause=name, fix=name)
    raise error  # Its own frame holds it, so only the garbage collector frees it.


def catch(name):
    with contextlib.suppress(RuntimeError):
        refuse(name)


def give_up(name):
    try:
        refuse(name)
    except RuntimeError:
        sys.exit(2)


def convert(name):
    try:
        refuse(name)
    except RuntimeError as error:
        raise KeyError(name) from error


def say_so(name):
    try:
        refuse(name)
    except RuntimeError as error:
        raise SystemExit(str(error)) from None


def exit_later(name):
    catch(name)
    exit(1)


async def tasks():
    async def task(name):
        refuse(name)

    await asyncio.wait([asyncio.create_task(task("fatal: asyncio"))])
    with contextlib.suppress(RuntimeError):
        await asyncio.create_task(task("caught: asyncio"))


def in_worker(make, action, where):
    name = f"{'caught' if action is catch else 'fatal'}: {action.__name__} in {where}"
    (worker := make(target=action, args=[name])).start()
    worker.join()


def everything():
    for action in refuse, catch, give_up, convert:
        in_worker(multiprocessing.get_context("fork").Process, action, "fork")
    in_worker(multiprocessing.get_context("spawn").Process, convert, "spawn")
    in_worker(multiprocessing.get_context("forkserver").Process, give_up, "forkserver")
    for action in refuse, catch, convert:
        in_worker(threading.Thread, action, "a thread")
    for action in "refuse", "say_so", "exit_later":
        subprocess.run([sys.executable, __file__, action], check=False)
    with multiprocessing.Pool(1) as pool:
        pool.apply_async(refuse, ["fatal: Pool"]).wait()
        pool.apply(catch, ["caught: in Pool"])
        with contextlib.suppress(RuntimeError):
            pool.apply(refuse, ["caught: by the owner of Pool"])
    for kind in concurrent.futures.ProcessPoolExecutor, concurrent.futures.ThreadPoolExecutor:
        with kind(1) as pool, contextlib.suppress(RuntimeError):
            pool.submit(refuse, f"fatal: {kind.__name__}")
            pool.submit(refuse, f"caught: by the owner of {kind.__name__}").result()
    asyncio.run(tasks())
    handler = wsgiref.handlers.SimpleHandler(None, io.BytesIO(), sys.stderr, {"SERVER_PROTOCOL": "HTTP/1.0"})
    handler.run(lambda *_: refuse("fatal: a request's handler"))
    with unittest.TestCase().assertRaises(RuntimeError):
        refuse("caught: assertRaises")
    with contextlib.suppress(SystemExit):
        give_up("caught: with its exit")


if __name__ == "__main__":
    if sys.argv[1:]:
        globals()[sys.argv[1]](f"fatal: {sys.argv[1]} in a subprocess")
    else:
        everything()
