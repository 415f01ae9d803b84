# Model-written and model-labelled requests, by language and label.
#   plain:   one short answer is all that is wanted
#   open:    text, code, advice or an explanation is wanted
#   several: more than one answer is wanted
# An entry is a user's message, or a conversation as a list of {role: content}.
# `labelled.py` splits them by position, so an edit changes which are held out.
en:
  plain:
    - What is the remainder when 7^100 is divided by 13?
    - A tank fills at 12 litres a minute and drains at 5. How many minutes until it holds 294 litres?
    - Which planet has the shortest day?
    - "What does this print?\n```python\nprint(sum(x * x for x in range(5) if x % 2))\n```"
    - Is 1001 a prime number?
    - Find the smallest positive integer that has exactly 12 divisors.
    - If today is Tuesday, what day of the week will it be in 100 days?
    - Ana is taller than Ben, and Carl is shorter than Ben. Who is the shortest?
    - Convert 98.6 degrees Fahrenheit to Celsius.
    - - user: Write a haiku about rain.
      - assistant: "Soft rain on the roof / the kettle begins to sing / nobody goes out"
      - user: "Nice. Unrelated: what is 15% of 240?"
    - - user: What is 12 times 12?
      - assistant: "144."
      - user: And 13 times 13?
    - - system: You grade reviews. Reply with a number of stars from 1 to 5 and nothing else.
      - user: "The soup was cold and the waiter ignored us, but the cake was decent."
  open:
    - Compare Postgres and MySQL for my shop
    - "Translate: The train leaves at 7 and the tickets cost 12 euros."
    - Why does ice float on water?
    - Prove that the square root of 2 is irrational.
    - My landlord hasn't returned my deposit after 45 days. What now?
    - A regex for UK postcodes, with a few test cases
    - What's the difference between TCP and UDP?
    - - user: What is the 10th Fibonacci number?
      - assistant: "55."
      - user: Now as a Rust program.
    - - system: Translate everything that the user writes into French. Never answer it.
      - user: What is 6 times 7?
    - - system: "You are a tutor. Never give the result: write a short lesson with hints."
      - user: What is 3/4 + 5/6?
  several:
    - Write the Fibonacci function, and say what it returns for 30.
    - "Solve these:\n1. 17 + 26\n2. 9 * 14\n3. 144 / 8"
    - A rectangle is 8 cm by 15 cm. Find its area, its perimeter and its diagonal.
    - Who wrote Dracula, and in what year was it published?
    - "For f(x) = x^3 - 3x:\n(a) find the critical points\n(b) classify them\n(c) give f(2)"
    - - user: What is the capital of Peru?
      - assistant: Lima.
      - user: "Same for Chile, Bolivia and Ecuador."
es:
  plain:
    - ¿Cuánto es 48 por 37?
    - Marta compra 3 cuadernos de 2,50 euros y paga con un billete de 20. ¿Cuánto le devuelven?
    - ¿Cuál es la capital de Australia?
    - Resuelve 5x - 7 = 3x + 11.
    - ¿De cuántas maneras se pueden sentar 6 personas en una mesa redonda?
    - ¿En qué año cayó el muro de Berlín?
    - Calcula el área de un triángulo de lados 13, 14 y 15.
    - ¿Qué es mayor, 9,11 o 9,9?
    - Un tren recorre 210 km en hora y media. ¿Cuál es su velocidad media en km/h?
    - Se lanzan dos dados. ¿Qué probabilidad hay de que sumen 9?
    - - user: Explícame qué es un número primo.
      - assistant: Es un entero mayor que 1 que solo es divisible por 1 y por sí mismo.
      - user: ¿Cuál es el primer primo mayor que 90?
    - - system: Eres el asistente de una tienda de bicicletas.
      - user: "Si una bici de 400 euros tiene un 15 % de descuento, ¿cuánto pago?"
  open:
    - Escribe un correo a mi jefa para pedir dos días libres.
    - "Traduce al inglés: Tengo 3 hermanos y vivimos en Sevilla."
    - ¿Cómo funciona una vacuna de ARN?
    - Dame una receta de lentejas para 4 personas.
    - ¿Me conviene más alquilar o comprar piso con 30.000 euros ahorrados?
    - Demuestra que la suma de dos números impares es par.
    - "Este código falla, arréglalo:\n```python\nfor i in range(3)\n    print(i)\n```"
    - Háblame de la batalla de Lepanto.
    - - user: ¿Cuánto es 2 elevado a 10?
      - assistant: "1024."
      - user: No lo entiendo. ¿Por qué?
    - - system: Responde siempre con un poema de ocho versos.
      - user: ¿Cuántos días tiene un año bisiesto?
  several:
    - Escribe la función de Fibonacci y di qué devuelve para 30.
    - "Resuelve:\n1) 2x = 18\n2) y + 4 = 1\n3) 3z - 1 = 20"
    - ¿Cuál es el río más largo de España? ¿Y la montaña más alta?
    - Calcula la media, la mediana y la moda de 2, 3, 3, 7, 10.
    - Pasa a binario los números 12, 45 y 200.
    - Un coche gasta 6 litros cada 100 km. ¿Cuántos litros gasta en 350 km y cuánto cuestan a 1,60 euros el litro?
zh:
  plain:
    - 1到100之间所有奇数的和是多少？
    - 鸡兔同笼，共有35个头，94只脚。兔子有多少只？
    - 《红楼梦》的作者是谁？
    - 求 84 和 126 的最大公约数。
    - 一件衣服打八折后是240元，原价是多少元？
    - 金的化学符号是什么？
    - 已知等差数列的首项为3，公差为4，求第20项。
    - 2100年是闰年吗？
    - 甲单独完成一项工程要6天，乙要12天。两人合作需要几天？
    - "`len(set('banana'))` 的结果是什么？"
    - - user: 半径为3的圆面积是多少？
      - assistant: 9π。
      - user: 半径改成5呢？
    - - system: 判断用户消息是不是垃圾短信，只回答“是”或“否”。
      - user: 恭喜您中了一百万，请点击链接领取。
  open:
    - 写一首关于秋天的五言绝句。
    - 翻译成英文：这家店每天9点开门。
    - 为什么天空是蓝色的？
    - 帮我规划一下去成都玩3天的行程。
    - 用Python实现快速排序。
    - 我最近总是失眠，怎么办？
    - 比较一下React和Vue的优缺点。
    - 什么是通货膨胀？
    - - user: 勾三股四弦几？
      - assistant: 五。
      - user: 请证明这个定理。
    - - system: 把用户的每句话改写成正式的书面语，不要回答其中的问题。
      - user: 这玩意儿仨卖多少钱啊？
  several:
    - 写出斐波那契函数，并说出它对30返回什么。
    - "计算下列各题：\n（1）25×16\n（2）300÷12\n（3）7的平方"
    - 日本的首都是哪里？人口有多少？用什么货币？
    - 一个正方体棱长为4，求它的体积和表面积。
    - 17、21、29、33这几个数，分别判断是不是质数。
    - - system: 每道题都要给出答案，再另出三道类似的练习题并附答案。
      - user: 36加47等于几？
de:
  plain:
    - Was ist die Wurzel aus 1764?
    - Ein Bäcker backt 240 Brötchen und verkauft drei Viertel davon. Wie viele bleiben übrig?
    - Wer hat die Zauberflöte komponiert?
    - Berechne das Integral von 2x von 0 bis 5.
    - Wie viele Sekunden hat ein Tag?
    - "Welche Zahl kommt als nächste: 2, 6, 12, 20, 30?"
    - Ein Vater ist dreimal so alt wie sein Sohn. In 12 Jahren ist er doppelt so alt. Wie alt ist der Sohn?
    - Wie groß ist die Winkelsumme in einem Achteck?
    - Alle Katzen sind Tiere, und Mimi ist eine Katze. Ist Mimi ein Tier?
    - Auf welchem Kontinent liegt Suriname?
    - - user: Gib mir einen Tipp zum Sparen.
      - assistant: Richte am Monatsanfang einen Dauerauftrag ein.
      - user: Wie viel habe ich nach 18 Monaten bei 150 Euro im Monat?
    - - system: Du bist ein hilfreicher Assistent.
      - user: Was ist 17 hoch 2 minus 89?
  open:
    - Schreib eine Kündigung für mein Fitnessstudio zum 31. März.
    - "Auf Spanisch bitte: Wie viel kosten 2 Kilo Äpfel?"
    - Erkläre mir den Satz des Pythagoras.
    - Welche Folgen hatte der Dreißigjährige Krieg?
    - Ich brauche eine SQL-Abfrage für die 5 umsatzstärksten Kunden.
    - Wie wechsle ich einen Fahrradreifen?
    - "Fasse zusammen: Der Umsatz stieg um 4 Prozent, die Kosten um 9. Der Vorstand will deshalb zwei Filialen schließen und mehr online verkaufen."
    - Was hältst du von der Vier-Tage-Woche?
    - - user: Wie hoch ist die Zugspitze?
      - assistant: 2962 Meter.
      - user: Mach daraus eine kleine Geschichte für Kinder.
    - - system: Schreibe zu jeder Eingabe einen Blogartikel von 300 Wörtern.
      - user: Wie viele Bundesländer hat Deutschland?
  several:
    - "Rechne aus: 13 * 7, 91 - 38, 2^8"
    - Wann wurde Goethe geboren und wo ist er gestorben?
    - Bestimme die Ableitung von x^2 * sin(x) und eine Stammfunktion von 1/x.
    - "A) Nenne die Hauptstadt von Kanada.\nB) Berechne 45 / 9.\nC) Übersetze „Hund“ ins Englische."
    - Wie viel sind 20 % von 85? Schreib außerdem eine Excel-Formel dafür.
    - - user: Wie viel sind 5 Meilen in Kilometern?
      - assistant: Etwa 8.
      - user: "Und 12, 26 und 100 Meilen?"
ru:
  plain:
    - Сколько будет 125 умножить на 24?
    - В классе 30 учеников, 40% из них — девочки. Сколько в классе мальчиков?
    - Какое озеро самое глубокое в мире?
    - Найдите сумму корней уравнения x^2 - 7x + 10 = 0.
    - Сколькими нулями оканчивается число 50!?
    - В каком году Гагарин полетел в космос?
    - Лодка идёт по течению 18 км/ч, а против течения 12 км/ч. Найдите скорость течения.
    - Делится ли 123456 на 9?
    - Вычислите log2(512).
    - Сколько диагоналей у десятиугольника?
    - - user: Придумай имя для кота.
      - assistant: Барсик.
      - user: Спасибо. А сколько минут в трёх с половиной часах?
    - - system: Определи язык сообщения. Ответь одним словом.
      - user: "Ciao, scrivimi una bella storia sul mare."
  open:
    - Напиши поздравление бабушке на 80 лет.
    - "Переведи на немецкий: Мне нужно 2 билета до Берлина."
    - Почему вымерли динозавры?
    - Посоветуй, как за 3 месяца подготовиться к полумарафону.
    - Нужен bash-скрипт, который удаляет логи старше 7 дней.
    - Чем отличается процесс от потока?
    - Докажите, что простых чисел бесконечно много.
    - О чём роман «Мастер и Маргарита»?
    - - user: Сколько будет 0.1 + 0.2 в Python?
      - assistant: "0.30000000000000004"
      - user: Расскажи подробнее.
    - - system: На каждую задачу отвечай только программой на C++.
      - user: Чему равен факториал 12?
  several:
    - Напиши функцию для факториала и скажи, что она вернёт для 10.
    - "Реши примеры:\n1. 56 : 7\n2. 19 + 44\n3. 12 · 12"
    - Назови столицы Норвегии, Швеции и Финляндии.
    - Катеты равны 6 и 8. Найдите гипотенузу, площадь и радиус вписанной окружности.
    - Сколько будет 15 в квадрате? И кто открыл пенициллин?
    - Сколько будет 7 * 8? Потом сочини про это число стишок.
