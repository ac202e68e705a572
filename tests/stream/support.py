import asyncio


async def read_all(subscriber, topic, offset=0):
    end, messages = (await subscriber.bounds(topic)).end, []
    async with asyncio.timeout(60):
        while offset < end:
            for received in await subscriber.read(topic, offset):
                messages.append(received.message)
                offset = received.offset + 1
    return messages
