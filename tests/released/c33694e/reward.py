def score(reply, row):
    return {"reward": sum(map(ord, reply)) % 3, "success": row["answer"] in reply[-4:]}
