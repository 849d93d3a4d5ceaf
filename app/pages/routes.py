def add_pages(api):
    pass
