"""The job on the other Python queues. None of them stores a result."""

import dramatiq
import redis
from celery import Celery
from dramatiq.brokers.redis import RedisBroker
from huey import RedisHuey
from jobs import SOCKET, job

huey = RedisHuey(url=f"unix://{SOCKET}", results=False)
on_huey = huey.task()(job)

dramatiq.set_broker(RedisBroker(client=redis.Redis(unix_socket_path=SOCKET)))
on_dramatiq = dramatiq.actor(job)

celery = Celery(broker=f"redis+socket://{SOCKET}")
on_celery = celery.task(job, ignore_result=True)
