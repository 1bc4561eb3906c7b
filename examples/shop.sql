-- A made-up shop for docs/churn.md, in PostgreSQL. It has 1,000 customers and their orders of 2025.
-- Each customer orders at a steady rate, and some stop for good. Those on the plus plan stay longer.
CREATE TABLE customers (
    id integer PRIMARY KEY,
    country text NOT NULL,
    plan text NOT NULL
);
CREATE TABLE orders (
    id integer PRIMARY KEY,
    customer_id integer NOT NULL REFERENCES customers,
    placed_at timestamptz NOT NULL,
    amount numeric(8, 2) NOT NULL,
    channel text NOT NULL,
    is_cancelled boolean NOT NULL
);

DO $$ BEGIN PERFORM setseed(0); END $$;

INSERT INTO customers
SELECT id, (ARRAY['DE', 'FR', 'GB', 'US'])[1 + floor(4 * random())], CASE WHEN random() < 0.3 THEN 'plus' ELSE 'basic' END
FROM generate_series(1, 1000) AS id;

WITH habits AS MATERIALIZED (
    SELECT id, floor(240 * random() ^ 3) AS first_day, 0.03 + 0.1 * random() AS orders_per_day,
           -ln(1 - random()) * CASE plan WHEN 'plus' THEN 1500 ELSE 500 END AS active_days
    FROM customers
), days AS MATERIALIZED (
    SELECT habits.*, day, random() AS draw FROM habits, generate_series(0, 364) AS day
), placed AS MATERIALIZED (
    SELECT id, timestamptz '2025-01-01 00:00Z' + floor(86400 * (day + random())) * interval '1 second' AS placed_at
    FROM days
    WHERE day = first_day OR (day BETWEEN first_day AND first_day + active_days AND draw < orders_per_day)
)
INSERT INTO orders
SELECT row_number() OVER (ORDER BY placed_at), id, placed_at, 5 + 150 * random() ^ 3,
       CASE WHEN random() < 0.6 THEN 'web' ELSE 'app' END, random() < 0.05
FROM placed;
